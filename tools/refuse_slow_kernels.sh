#!/bin/sh
# A compiler launcher: runs nvcc, and fails if ptxas took a kernel's asynchrony away. ptxas itself
# reports a serialised wgmma or an ignored setmaxnreg as mere information.
report=$("$@" -Xptxas=-v 2>&1)
status=$?
[ -z "$report" ] || printf '%s\n' "$report" | grep -Ev '^ptxas info +: [^(]|bytes stack frame' >&2
if printf '%s\n' "$report" | grep -q '(C75[0-9][0-9])'; then
  echo "error: this nvcc would make slow kernels. Name release 12.9 or 13.0 in CUDACXX." >&2
  exit 1
fi
exit $status
