_s_group= _s_login= _s_preserve= _s_own_shell= _s_program_user= _s_has_script= _s_script=

_s_option() {
    case $1 in
        c | command | session-command) _s_has_script=1 _s_script=$2 ;;
        s | shell) _s_own_shell=$2 ;;
        g | group) _s_group=$2 ;;
        u | user) _s_program_user=$2 ;;
        l | login) _s_login=1 ;;
        m | p | preserve-environment) _s_preserve=1 ;;
        # The environment is always kept, and a box with one id has no supplementary groups.
        f | P | G | w | fast | pty | supp-group | whitelist-environment) ;;
        V | version) echo "$_s_name (sandlot's stand-in)"; exit 0 ;;
        h | help) echo "usage: $_s_name [-lm] [-c command] [-g group] [-s shell] [-] [user [argument ...]]"; exit 0 ;;
        *) _s_fail "the option '$1' is not supported in this box" ;;
    esac
}

# Options may come anywhere, so each other word is moved to the end. _s_left counts the unread ones.
_s_left=$# _s_options=1
while [ "$_s_left" -gt 0 ]; do
    _s_word=$1 _s_left=$((_s_left - 1))
    shift
    case $_s_options$_s_word in
        1--) _s_options=0 ;;
        1-) _s_login=1 ;;
        1--command | 1--session-command | 1--shell | 1--group | 1--user | 1--supp-group | 1--whitelist-environment)
            [ "$_s_left" -gt 0 ] || _s_fail "option '$_s_word' requires an argument"
            _s_option "${_s_word#--}" "$1"
            _s_left=$((_s_left - 1)); shift ;;
        1--*=*) _s_word=${_s_word#--}; _s_option "${_s_word%%=*}" "${_s_word#*=}" ;;
        1--*) _s_option "${_s_word#--}" ;;
        1-*)
            _s_word=${_s_word#-}
            while [ -n "$_s_word" ]; do
                _s_letter=${_s_word%"${_s_word#?}"} _s_word=${_s_word#?} _s_value=
                case $_s_letter in [csguGw])
                    _s_value=$_s_word _s_word=
                    if [ -z "$_s_value" ]; then
                        [ "$_s_left" -gt 0 ] || _s_fail "option requires an argument -- '$_s_letter'"
                        _s_value=$1 _s_left=$((_s_left - 1)); shift
                    fi
                esac
                _s_option "$_s_letter" "$_s_value"
            done ;;
        *)
            set -- "$@" "$_s_word"
            # What follows the program of `runuser -u` is its own.
            [ -z "$_s_program_user" ] || _s_options=0 ;;
    esac
done

_s_target=${_s_program_user:-${1:-root}}
_s_find_user "$_s_target" || _s_fail "user $_s_target does not exist"
if [ -n "$_s_program_user" ]; then
    [ $# -gt 0 ] || _s_fail "no command was specified"
else
    [ $# = 0 ] || shift
    [ -z "$_s_preserve" ] || [ -n "$_s_login" ] || _s_shell=${SHELL:-$_s_shell}
    _s_shell=${_s_own_shell:-$_s_shell}
    [ -z "$_s_has_script" ] || set -- -c "$_s_script" "$@"
    set -- "$_s_shell" ${_s_login:+-l} "$@"
fi
if [ -n "$_s_login" ] || [ -z "$_s_preserve" ]; then
    export HOME="$_s_home" SHELL="$_s_shell" USER="$_s_user" LOGNAME="$_s_user"
fi
[ -z "$_s_login" ] || _s_go_home
_s_execute "$@"
