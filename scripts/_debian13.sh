# shellcheck shell=bash

# unpack_from_debian13 FOLDER PACKAGE...: unpacks those packages there, without their dependencies.
unpack_from_debian13() (
  folder=$1
  shift
  cd "$(mktemp -d)"
  trap 'rm -rf "$PWD"' EXIT
  mkdir -p lists/partial
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >sources.list
  apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "Dir::Etc::SourceList=$PWD/sources.list"
    -o Dir::Etc::SourceParts=- -o Acquire::Languages=none -o APT::Sandbox::User=root)
  "${apt[@]}" update
  "${apt[@]}" download "${@/%//trixie}"
  for archive in ./*.deb; do dpkg-deb -x "$archive" "$folder"; done
)
