# Variables here start with _s_, so that they change none of the caller's.
_s_name=${0##*/}

_s_fail() {
    printf '%s: %s\n' "$_s_name" "$1" >&2
    exit 1
}

# Sets _s_user, _s_uid, _s_home and _s_shell from the entry for a name, or for "#uid".
_s_find_user() {
    if [ -r /etc/passwd ]; then
        while IFS=: read -r _s_user _s_rest _s_uid _s_rest _s_rest _s_home _s_shell || [ -n "$_s_user" ]; do
            if [ "$_s_user" = "$1" ] || [ "#$_s_uid" = "$1" ]; then
                _s_shell=${_s_shell%"$_s_return"}
                _s_shell=${_s_shell:-/bin/sh}
                return 0
            fi
        done </etc/passwd
    fi
    _s_home=/ _s_shell=/bin/sh
    case $1 in
        root | '#0') _s_user=root _s_uid=0 ;;
        '#' | '#'*[!0-9]*) return 1 ;;
        '#'*) _s_user=${1#?} _s_uid=${1#?} ;;
        *) return 1 ;;
    esac
}

# Sets _s_caller to the uid of this process.
_s_find_caller() {
    while read -r _s_rest _s_caller _s_rest2; do
        [ "$_s_rest" != Uid: ] || return 0
    done </proc/self/status
}

_s_go_home() {
    cd -- "$_s_home" 2>/dev/null || printf '%s: warning: cannot change directory to %s\n' "$_s_name" "$_s_home" >&2
}

# Becomes a program that runs as _s_user, and in _s_group if that is set.
_s_execute() {
    _s_find_caller
    if [ "$_s_caller" = "$_s_uid" ] && [ -z "$_s_group" ]; then
        exec "$@"
    fi
    _s_switch "$_s_user${_s_group:+:${_s_group#\#}}" "$@"
}
