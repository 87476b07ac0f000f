#!/bin/sh
# shellcheck disable=SC1091,SC2154
# A VM's first process, in its initrd, on BusyBox. It starts the guest in the box's root, and then serves the host.
# /settings has the limits, the disks and, as the arguments, the guest's command. With none, the boot is a trial.
set -e
export PATH=/bin
. /settings

if [ -n "$entering" ]; then
  # This is the first process of the box's own namespaces. The guest takes its place.
  [ -z "$privileged" ] || cp -a /devices/pts /devices/shm /devices/fd /devices/std* /dev
  mount -a
  for point in dev sys sys/fs/cgroup proc/sys; do
    [ -n "$privileged" ] || mount -o remount,bind,ro none /box/$point
  done
  # These are only covered by the move. While one is writable, the box may mount a writable one of its own.
  for point in proc sys; do
    [ -n "$privileged" ] || mount -o remount,bind,ro none /$point
  done
  cd /box
  mount --move . /
  # Root of a user namespace can own and install anything, but can't lift the limits that are set here.
  exec env -i "$@"
fi

trap 'reboot -f' EXIT
mount -t devtmpfs none /dev
mount -t proc none /proc
mount -t sysfs none /sys
for module in /modules/*; do [ ! -e "$module" ] || insmod "$module" || :; done

tries=0
# The kernel adds the ports in order, and shows each a moment before it can be opened.
until port=$(echo /dev/vport*p2) && [ -e "$port" ] && command exec 4<>"$port"; do
  [ $((tries += 1)) -lt 2000 ] || { echo "The kernel has no driver for a virtio console on MMIO."; exit; }
  usleep 5000
done
for port in /dev/vport*p1; do exec 3<>"$port"; done
# A write waits for the host's end to open, where a read would find the end of its input.
echo >&4
echo up >&3
[ $# -gt 0 ] || exit

mount_disk() {
  for device in /sys/block/vd*; do
    read -r serial <"$device/serial" || :
    [ "$serial" != "$1" ] || break
  done
  mount -t ext4 -o "$2" "/dev/${device##*/}" "/disks/$1"
}
lowers=
for layer in $layers; do
  mount_disk "$layer" ro,noload
  lowers=$lowers/disks/$layer/root:
done
mount_disk image ro
mount_disk own noatime,noinit_itable,discard
mkdir -p /disks/own/root /disks/own/work
mount -t overlay -o "lowerdir=$lowers/disks/image,upperdir=/disks/own/root,workdir=/disks/own/work" \
  -o redirect_dir=on,index=off,metacopy=off overlay /box

cd /box
for folder in proc sys dev; do
  if [ -L $folder ] || [ -f $folder ]; then rm $folder; fi
  [ -d $folder ] || mkdir $folder
done
# These fail on a full disk, which must not keep the box from starting.
[ -e tmp ] || mkdir -m 1777 tmp || :
[ -e workspace ] || mkdir workspace || :
[ ! -d etc ] || [ -L etc ] || [ -L etc/hosts ] || [ -s etc/hosts ] ||
  printf '127.0.0.1 localhost sandlot\n::1 localhost\n' >etc/hosts || :
# The guest is the name server.
[ ! -d etc ] || [ -L etc ] || { [ ! -L etc/resolv.conf ] && [ -f etc/resolv.conf ] && grep -qx 'nameserver 127.0.0.11' etc/resolv.conf; } ||
  { rm -f etc/resolv.conf && echo 'nameserver 127.0.0.11' >etc/resolv.conf; } || :
cd /

ip link set lo up
echo sandlot >/proc/sys/kernel/hostname
echo 0 >/proc/sys/net/ipv4/ip_unprivileged_port_start
# Or a request for more than the VM has would just fail, and nothing would say that the limit was the cause.
echo 1 >/proc/sys/vm/overcommit_memory
group=/sys/fs/cgroup/box
mount -t cgroup2 -o nsdelegate none /sys/fs/cgroup
echo +memory +pids +cpu >/sys/fs/cgroup/cgroup.subtree_control
mkdir $group
echo "$memory" >$group/memory.max
echo "$pids" >$group/pids.max
echo "$quota" >$group/cpu.max

unshare -U sleep 2000000000 3>&- 4>&- &
until echo 0 0 4294967295 2>/dev/null >/proc/$!/uid_map; do kill -0 $!; done
echo 0 0 4294967295 >/proc/$!/gid_map
ln -s /proc/$!/ns/user /users

(
  entering=1 unshare -m -p -f sh -c "echo 0 >$group/cgroup.procs && exec /init" <&4 >&4 3>&- 4>&- || :
  reboot -f
) &

while read -r request <&3; do
  fsfreeze "--$request" /disks/own && echo ok >&3 || echo failed >&3
done
# The host has disconnected, or has died. `reboot` saves what was written.
kill -KILL -1
fsfreeze --unfreeze /disks/own 2>/dev/null
