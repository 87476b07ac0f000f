# Runs one command, and relays its input, output and exit status. The host adds _s_number, _s_exec, and a call of _s_run.

# Each FIFO has only a descriptor, which the server reaches through /proc, so a command can't delete it.
_s_run() {
    _s_name=$_s_scratch/.sandlot-$_s_token
    [ -d "$_s_scratch" ] || mkdir -p "$_s_scratch"
    mkfifo -m 600 "$_s_name.0" "$_s_name.1" "$_s_name.2" || exit
    exec 4<>"$_s_name.0" 5<>"$_s_name.1" 6<>"$_s_name.2"
    rm -f "$_s_name.0" "$_s_name.1" "$_s_name.2"
    echo "$$"
    exec </dev/null >/dev/null 2>&1
    $1 | {
        { _s_watch 7>&1 | _s_pump stdout 5 8>&-; } 8>&1 | _s_pump stderr 6
        kill -9 0
    }
}

# Pass input on. The host sends a piece only when the last one has been taken.
_s_feed() {
    while read -r _s_size <&4 && [ "$_s_size" != end ]; do
        _s_piece=$(head -c "$_s_size" <&4)
        printf %s "$_s_piece" | base64 -d
        echo "$_s_number fed" >&3
    done
}

# Send output in pieces. After every few, wait for the host to say "more", or "drop" for the output of what
# runs on in the background.
_s_pump() {
    trap '' PIPE
    _s_count=0
    while _s_piece=$(dd bs=65536 count=1 | _s_encode) && [ -n "$_s_piece" ]; do
        _s_send "$_s_number" "$1" "$_s_piece" && echo "$_s_number piece $1" >&3 || exec cat >/dev/null
        if [ $((_s_count += 1)) = "$_s_window" ]; then
            _s_count=0
            read -r _s_word <&"$2"
            [ "$_s_word" = more ] || exec cat >/dev/null
        fi
    done
    echo "$_s_number closed $1" >&3
}

# Run the command. The token marks the end of its own output, which its background may hold open for ever.
_s_watch() {
    _s_count_kills
    _s_before=$_s_kills
    # A shell tells a signal from an exit code only by what it prints.
    _s_text=$({ (exec >&7 2>&8 4>&- 5>&- 6>&- 7>&- 8>&-; _s_exec); echo "$?"; } 2>&1)
    _s_count_kills
    _s_status=${_s_text##*[!0-9]}
    [ "$_s_text" = "$_s_status" ] && _s_how=exited || _s_how=killed
    echo "$_s_number exit $_s_status $_s_how $((_s_kills - _s_before))" >&3
    printf '\0%s' "$_s_token" >&7
    printf '\0%s' "$_s_token" >&8
}

_s_count_kills() {
    _s_kills=0
    for _s_file in /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control; do
        [ -r "$_s_file" ] || continue
        while read -r _s_key _s_value; do [ "$_s_key" != oom_kill ] || _s_kills=$_s_value; done <"$_s_file"
    done
}

# In the command's own process: go to its folder, and take the mark by which its whole tree is found.
_s_enter() {
    if ! cd -P -- "$1" 2>/dev/null; then
        [ -d "$_s_workdir" ] || mkdir -p "$_s_workdir" 2>/dev/null
        if [ "$1" = "$_s_workdir" ] && [ -d "$1" ] && [ ! -x "$1" ] && chmod u+x "$1" 2>/dev/null; then
            # As in a shell that was there before a `chmod`: the command is refused the files.
            cd -P -- "$1"
            _s_entered=$?
            chmod u-x "$1"
        else
            cd -P -- "$1" 2>/dev/null
            _s_entered=$?
        fi
        if [ "$_s_entered" != 0 ]; then
            if [ -d "$1" ]; then _s_why=EACCES; elif [ -e "$1" ]; then _s_why=ENOTDIR; else _s_why=ENOENT; fi
            echo "$_s_number cwd $_s_why" >&3
            exit
        fi
    fi
    unset OLDPWD
    { ulimit -S -x "$2" || ulimit -S -w "$2"; } 2>/dev/null
    read -r _s_pid _s_rest </proc/self/stat
    echo "$_s_number pid $_s_pid" >&3
    exec 3>&-
    _s_setsid=$(command -v setsid)
}
