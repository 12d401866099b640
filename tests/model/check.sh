#!/bin/bash
# Checks every state of lockstep.pml, and then that each planted fault is caught.
set -euo pipefail
model=$(realpath "$(dirname "$0")/lockstep.pml")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

# check NAME OPTIMISATION EXPECTED: the verifier, built with NAME defined, must print EXPECTED.
check() {
  spin "-D$1" -a "$model" >report
  cc -w "$2" -DSAFETY -DNOREDUCE -DNOFAIR -o verifier pan.c
  ./verifier -n -m10000 -w24 >report
  if ! grep -q "$3" report || grep -q "depth too small\|out of memory" report; then
    cat report
    echo "$1: expected '$3'" >&2
    exit 1
  fi
  echo "$1: $3 ($(awk '/states, stored/ { print $1 }' report) states)"
}

check AS_BUILT -O1 "errors: 0"
for fault in RING_WITHOUT_FENCE ARM_AFTER_LOOKING FAIL_WITHOUT_RINGING NO_WATCH; do
  check $fault -O0 "pan:1: invalid end state"
done
check ONE_SLOT -O0 "assertion violated.*data"
check NO_SECOND_LOOK -O0 "assertion violated excused"
