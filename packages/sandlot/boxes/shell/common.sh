# What server.sh, request.sh and runner.sh share. All names start with _s, because commands inherit the image's
# variables through these shells. The host's stream is descriptor 3.

# Send bytes, given in base64, as the lines "NUMBER KIND TEXT". A short line is written whole, so any number of
# processes can share the stream.
_s_send() {
    for _s_line in $3; do echo "$1 $2 $_s_line" >&3 || return; done
}

_s_recv() {
    _s_data=
    _s_data=$(head -c "$1")
}

_s_encode() {
    base64 $_s_width
}
