# Answers the host, one request at a time. A request is a line of shell, and may be followed by data, which
# starts with "#" so that it does nothing if it can't be taken. One that starts with "+" runs in a child shell.

_s_serve() {
    exec 3>&1 2>/dev/null
    # Without a handler of its own, a shell that is PID 1 would give in to a command's SIGINT.
    trap '_s_sigint=1' INT
    while :; do
        _s_sigint=
        if IFS= read -r _s_request; then
            # With `command`, a fork that fails is not the end of the shell.
            case $_s_request in
                "#"*) continue ;;
                +*) command eval _s_delegate ;;
                *) command eval "$_s_request" ;;
            esac
            echo "0 done"
        elif [ -z "$_s_sigint" ]; then
            exit
        fi
    done
}

# Report which tools are missing, and what else the host must know of this image.
_s_probe() {
    for _s_tool in base64 cat chmod dd find head ln mkdir mkfifo mv readlink rm setsid stat tee touch; do
        command -v "$_s_tool" >/dev/null || echo "0 missing $_s_tool"
    done
    [ -r /proc/self/stat ] || echo "0 missing /proc"
    _s_width=
    base64 -w 3000 </dev/null >/dev/null && _s_width="-w3000"
    echo "0 width $_s_width"
    for _s_file in /dev/shm /tmp "$1"; do
        [ -d "$_s_file" ] || [ "$_s_file" = /dev/shm ] || mkdir -p "$_s_file"
        [ -d "$_s_file" ] && [ -w "$_s_file" ] && echo "0 scratch $_s_file"
    done
    [ -d "$1" ] || mkdir -p "$1"
    for _s_file in /bin/bash /usr/bin/bash /bin/sh; do [ -x "$_s_file" ] && echo "0 shell $_s_file"; done
    echo "0 user $(stat -L -c %u /proc/self/)"
    ({ ulimit -S -x 12345 || ulimit -S -w 12345; } && _s_is_marked /proc/self 12345) && echo "0 marks"
}

# Run a request in a child shell. It may hold secrets, so it is not an argument, which any process could read.
_s_delegate() {
    _s_request=$_s_request sh -c "$_s_child" sh "$_s_width"
}

# Write to one of a runner's FIFOs.
_s_fifo() {
    [ -p "/proc/$1/fd/$2" ] && printf %s "$3" 1<>"/proc/$1/fd/$2"
}

_s_alive() {
    _s_proc "/proc/$1" && echo "0 lives"
}

# Builtins alone from here on, so that a command can be ended when the process table is full.

# Read a process's state, parent and session. Fails if it is dead.
_s_proc() {
    _s_stat=
    { while read -r _s_line; do _s_stat=$_s_line; done <"$1/stat"; } 2>/dev/null
    set -- ${_s_stat##*) }
    _s_state=$1 _s_parent=$2 _s_session=$4
    case $1 in "" | Z | X) return 1 ;; esac
}

_s_is_marked() {
    while read -r _s_line _s_key _s_unit _s_value _s_rest; do
        [ "$_s_unit" = locks ] || continue
        case $_s_value in $2) return ;; *) return 1 ;; esac
    done <"$1/limits"
    return 1
}

# Say "left" if the command with the mark $1, the session $2 and the runner $3 has left a process, and "filter"
# if one will end by itself. The guest's `processes.has_filter` has the rule. Say "busy" if the runner is at work.
_s_leftovers() {
    _s_found= _s_own=
    for _s_file in /proc/[0-9]*; do
        _s_proc "$_s_file" || continue
        if [ "$_s_session" = "$3" ]; then
            _s_own="$_s_own $_s_file"
        elif [ "$_s_session" = "$2" ] || _s_is_marked "$_s_file" "$1"; then
            _s_found="$_s_found $_s_file"
        fi
    done
    [ -z "$_s_found" ] || echo "0 left"
    for _s_file in $_s_found; do
        _s_is_filter "$_s_file" && echo "0 filter" && return
    done
    # Last, since a filter may write and end during the search. Passing output on ends some of the runner's processes.
    for _s_file in $_s_own; do
        _s_proc "$_s_file" && [ "$_s_state" = S ] || { echo "0 busy" && return; }
    done
}

_s_is_filter() {
    [ -p "$1/fd/0" ] || { [ ! -e "$1/fd/0" ] && [ -p "$1/fd/1" ]; } || return
    while read -r _s_key _s_value; do
        case $_s_key$_s_value in SigIgn:*[2367abef]) return 1 ;; esac
    done <"$1/status"
    for _s_pid in $_s_own; do [ "$_s_pid/fd/0" -ef "$1/fd/0" ] && return 1; done
    for _s_pid in $_s_found; do
        [ "$_s_pid/fd/0" -ef "$1/fd/0" ] && continue
        for _s_key in "$_s_pid"/fd/*; do [ "$_s_key" -ef "$1/fd/0" ] && return 1; done
    done
    return 0
}

# Stop the processes whose mark matches $1 or whose session is among $2, and their descendants. They are
# stopped before any is killed, since a dying parent would orphan a child that has dropped its mark.
_s_stop() {
    _s_proc /proc/self
    _s_own=$_s_session _s_found=" " _s_rounds=0 _s_fresh=1
    for _s_pid in $2; do kill -s STOP -- "-$_s_pid" || kill -s STOP "-$_s_pid"; done
    while [ -n "$_s_fresh" ] && [ $((_s_rounds += 1)) -le 20 ]; do
        _s_fresh=
        for _s_file in /proc/[0-9]*; do
            _s_pid=${_s_file#/proc/}
            case "$_s_found$$ " in *" $_s_pid "*) continue ;; esac
            _s_proc "$_s_file" && [ "$_s_session" != "$_s_own" ] || continue
            case " $2 " in
                *" $_s_session "* | *" $_s_pid "*) ;;
                *) case $_s_found in *" $_s_parent "*) ;; *) _s_is_marked "$_s_file" "$1" || continue ;; esac ;;
            esac
            kill -s STOP "$_s_pid" && _s_found="$_s_found$_s_pid " _s_fresh=1
        done
    done
}

# Send the signal $1 to all that _s_stop found.
_s_signal() {
    [ "$_s_found" = " " ] && return
    echo "0 found"
    kill -s "$1" $_s_found
}
