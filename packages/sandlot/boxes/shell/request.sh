# Carries out one request that needs several processes. In the server, a child that could not fork would spin
# for ever, since that is what an error under `command eval` does to a child of busybox 1.35.

_s_data() {
    printf %s "${_s_data#?}" | base64 -d
}

# Send what some code prints, and its status.
_s_reply() {
    _s_send 0 data "$({ (export LC_ALL=C; eval "$1") </dev/null; printf '\n%s' "$?"; } 2>&1 | _s_encode)"
}

# Not with `&`, whose children ignore SIGINT and can't undo that. The second setsid leads a group, and so forks.
_s_launch() {
    echo "0 runner $("$@" | setsid setsid sh)"
}

_s_newline='
'
_s_width=$1 _s_code=${_s_request#?}
unset _s_request
eval "$_s_code"
