#!/bin/sh
# Installs those of the named Debian or Ubuntu packages that are missing.
set -eu
if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian or Ubuntu, so these must be installed already: $*" >&2
  exit 0
fi

missing=
for package; do
  dpkg-query --show --showformat='${db:Status-Status}\n' "$package" 2>/dev/null |
    grep -qx installed || missing="$missing $package"
done
[ -n "$missing" ] || exit 0

as_root=
if [ "$(id -u)" != 0 ]; then
  as_root=$(command -v sudo) || {
    echo "There is no sudo here. As root, run: apt-get install$missing" >&2
    exit 1
  }
fi
$as_root apt-get update
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends $missing
