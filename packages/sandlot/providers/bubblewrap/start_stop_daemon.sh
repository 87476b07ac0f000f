#!/bin/sh
# Runs dpkg's start-stop-daemon, and lets it find a daemon that has become another user.
#
# --exec goes by /proc/PID/exe. To read another user's, root needs CAP_SYS_PTRACE, which would open the guest
# too. So `service NAME stop` would succeed and stop nothing. Such a daemon is matched by its name instead.
# Variables start with an underscore, so that none replaces one that is meant for the daemon.
_real=/opt/sandlot/start-stop-daemon

is_hidden() {
  for _process in /proc/[0-9]*; do
    [ "$_process" != /proc/1 ] && read -r _found <"$_process/comm" || continue
    [ "$_found" = "$1" ] && [ ! -e "$_process/exe" ] && return
  done 2>/dev/null
  return 1
}

_program='' _previous=''
for _word; do
  case $_previous in -x | --exec) _program=$_word ;; esac
  case $_word in --) break ;; --exec=*) _program=${_word#*=} ;; esac
  _previous=$_word
done
# The kernel keeps 15 bytes of a name.
_name=$(printf %.15s "${_program##*/}")
if [ -z "$_name" ] || ! is_hidden "$_name"; then
  exec "$_real" "$@"
fi

_state=option
for _word; do
  shift
  case $_state:$_word in
    option:-x | option:--exec) _state=value && continue ;;
    option:--exec=*) continue ;;
    option:--) _state=rest ;;
    value:*) _state=option && continue ;;
  esac
  set -- "$@" "$_word"
done
# First, so that the caller's own --name and --startas take precedence.
exec "$_real" --name "$_name" --startas "$_program" "$@"
