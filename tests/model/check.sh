#!/bin/bash
# Checks every state of each model, and then that each planted fault is caught.
set -euo pipefail
models=$(realpath "$(dirname "$0")")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

# check NAME OPTIMISATION EXPECTED [NAME]: the verifier, built with the names defined, must print EXPECTED.
check() {
  spin "-D$1" "-D${4:-NOTHING_ELSE}" -a "$model" >report
  cc -w "$2" -DSAFETY -DNOREDUCE -DNOFAIR -o verifier pan.c
  ./verifier -n -m10000 -w24 >report
  if ! grep -q "$3" report || grep -q "depth too small\|out of memory" report; then
    cat report
    echo "$1: expected '$3'" >&2
    exit 1
  fi
  echo "$1: $3 ($(awk '/states, stored/ { print $1 }' report) states)"
}

model=$models/lockstep.pml
check THREE_RANKS -O1 "errors: 0"
check TWO_RANKS -O0 "errors: 0"
check READ_OWN_DATA -O0 "assertion violated.*data" TWO_RANKS
for fault in NOTIFY_WITHOUT_FENCE ARM_AFTER_LOOKING FAIL_WITHOUT_NOTIFYING NO_WATCH; do
  check $fault -O0 "pan:1: invalid end state"
done
check ONE_SLOT -O0 "assertion violated.*data"
check NO_SECOND_LOOK -O0 "assertion violated excused"

model=$models/messages.pml
check MESSAGES -O0 "errors: 0"
for fault in NO_PROBE NO_WAY_BACK NO_CONFIRMATION; do
  check $fault -O0 "pan:1: invalid end state"
done
check DATA_WITHOUT_ACCEPT -O0 "assertion violated accepted"

model=$models/shrink.pml
check ONE_MACHINE -O0 "errors: 0"
check THREE_MACHINES -O0 "errors: 0"
check NO_CLAIM -O0 "assertion violated"
check NO_QUORUM -O0 "assertion violated" THREE_MACHINES
for fault in HEAR_THE_GONE DROP_EARLY; do
  check $fault -O0 "errors: 1"
done
