#!/bin/sh
# A compiler launcher: runs nvcc with ptxas's report on, and keeps the report beside the object.
previous=
for argument; do
  [ "$previous" = -o ] && report=$argument.ptxas
  previous=$argument
done

"$@" -Xptxas=-v 2>"$report"
status=$?
grep -Ev '^ptxas info +: [^(]|bytes stack frame' "$report" >&2
exit $status
