#!/bin/sh
# Usage: timed_stages.sh MAKE STAGE...
# Makes each stage in turn, and prints what each took. A stage is a target, or several joined by +,
# which run side by side. No target is made twice.
make=$1
shift
began=$(date +%s)
made=
table=
took() {
  seconds=$(($(date +%s) - $1))
  printf '%3d:%02d  %s' $((seconds / 60)) $((seconds % 60)) "$2"
}
trap 'printf "\n%s%s\n" "$table" "$(took "$began" "in all")"' EXIT

for stage; do
  targets=$(echo "$stage" | tr + ' ')
  start=$(date +%s)
  $make --no-print-directory --jobs=2 $made $targets
  status=$?
  table="$table$(took "$start" "$stage")$([ $status = 0 ] || echo ': failed')
"
  [ $status = 0 ] || exit $status
  for target in $targets; do made="$made --assume-old=$target"; done
done
