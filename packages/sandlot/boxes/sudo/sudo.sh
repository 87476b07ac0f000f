_s_target= _s_group= _s_mode= _s_folder= _s_keep_home= _s_background= _s_may_be_empty=
_s_usage='usage: sudo [-bEHinSsv] [-D directory] [-g group] [-u user] [VAR=value] [command [arg ...]]'

_s_option() {
    case $1 in
        u | user) _s_target=$2 ;;
        g | group) _s_group=$2 ;;
        D | chdir) _s_folder=$2 ;;
        i | login) _s_mode=login ;;
        s | shell) _s_mode=shell ;;
        v | validate) _s_mode=validate ;;
        l | list) _s_mode=list ;;
        e | edit) _s_mode=edit ;;
        b | background) _s_background=1 ;;
        E | preserve-env) [ -n "$2" ] || _s_keep_home=${_s_keep_home:-yes} ;;
        H | set-home) _s_keep_home=no ;;
        k | K | reset-timestamp | remove-timestamp) _s_may_be_empty=1 ;;
        # These are about passwords, which are never asked for, or change nothing in a box.
        A | B | N | n | P | S | askpass | bell | no-update | non-interactive | preserve-groups | stdin) ;;
        C | p | close-from | prompt) ;;
        V | version) echo "Sudo version 1.9 (sandlot's stand-in)"; exit 0 ;;
        h | help) echo "$_s_usage"; exit 0 ;;
        *) _s_fail "the option '$1' is not supported in this box. $_s_usage" ;;
    esac
}

_s_assignments=
while [ $# -gt 0 ]; do
    _s_word=$1
    case $_s_word in
        --) shift; break ;;
        --user | --group | --chdir | --prompt | --close-from)
            [ $# -gt 1 ] || _s_fail "option '$1' requires an argument"
            _s_option "${1#--}" "$2"; shift 2 ;;
        --*=*) _s_word=${1#--}; _s_option "${_s_word%%=*}" "${1#*=}"; shift ;;
        --*) _s_option "${1#--}"; shift ;;
        -?*)
            shift
            _s_word=${_s_word#-}
            while [ -n "$_s_word" ]; do
                _s_letter=${_s_word%"${_s_word#?}"} _s_word=${_s_word#?} _s_value=
                case $_s_letter in [ugDpC])
                    _s_value=$_s_word _s_word=
                    if [ -z "$_s_value" ]; then
                        [ $# -gt 0 ] || _s_fail "option requires an argument -- '$_s_letter'"
                        _s_value=$1; shift
                    fi
                esac
                _s_option "$_s_letter" "$_s_value"
            done ;;
        *)
            case ${1%%=*} in "$1" | '' | [0-9]* | *[!A-Za-z0-9_]*) break ;; esac
            export "$1"
            _s_assignments="$_s_assignments ${1%%=*} "
            shift ;;
    esac
done
if [ $# = 0 ] && [ -z "$_s_mode" ]; then
    [ -z "$_s_may_be_empty" ] || exit 0
    echo "$_s_usage" >&2
    exit 1
fi

# Sets a variable, unless the command line has.
_s_default() {
    case $_s_assignments in *" $1 "*) ;; *) export "$1=$2" ;; esac
}

_s_find_caller
_s_find_user "#$_s_caller"
_s_default SUDO_USER "$_s_user"
_s_default SUDO_UID "$_s_caller"
_s_default SUDO_GID "$(id -g 2>/dev/null)"
[ -n "$_s_target" ] || [ -z "$_s_group" ] || _s_target="#$_s_caller"
_s_find_user "${_s_target:-root}" || _s_fail "unknown user $_s_target"
_s_default USER "$_s_user"
_s_default LOGNAME "$_s_user"
if [ "$_s_keep_home" != yes ] || [ "$_s_mode" = login ]; then
    _s_default HOME "$_s_home"
fi
for _s_word in /usr/local/sbin /usr/local/bin /usr/sbin /usr/bin /sbin /bin; do
    case :$PATH: in *:$_s_word:*) ;; *) export PATH="${PATH:+$PATH:}$_s_word" ;; esac
done

case $_s_mode in
    validate) set -- true ;;
    list) set -- echo "User $SUDO_USER may run the following commands: (ALL) NOPASSWD: ALL" ;;
    edit) set -- ${SUDO_EDITOR:-${VISUAL:-${EDITOR:-vi}}} "$@" ;;
    login | shell)
        if [ $# -gt 0 ]; then
            # As sudo does it: the shell expands variables, and nothing else.
            _s_script=
            for _s_word; do
                _s_word=$(printf '%s.' "$_s_word" | sed 's/["`\\]/\\&/g')
                _s_script="$_s_script \"${_s_word%.}\""
            done
            set -- -c "$_s_script"
        fi
        if [ $_s_mode = login ]; then
            export SHELL="$_s_shell"
            set -- "$_s_shell" -l "$@"
            [ -n "$_s_folder" ] || _s_go_home
        else
            set -- "${SHELL:-$_s_shell}" "$@"
        fi ;;
esac
if [ -n "$_s_folder" ]; then
    cd -- "$_s_folder" 2>/dev/null || _s_fail "unable to change directory to $_s_folder"
fi

_s_is_program() {
    case $1 in */*) [ "$_s_caller" != 0 ] || { [ -f "$1" ] && [ -x "$1" ]; }; return ;; esac
    _s_rest=$PATH:
    while [ -n "$_s_rest" ]; do
        _s_word=${_s_rest%%:*} _s_rest=${_s_rest#*:}
        [ ! -f "${_s_word:-.}/$1" ] || return 0
    done
    return 1
}
_s_is_program "$1" || _s_fail "$1: command not found"

if [ -n "$_s_background" ]; then
    _s_execute "$@" &
else
    _s_execute "$@"
fi
