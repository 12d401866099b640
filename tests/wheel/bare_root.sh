#!/bin/bash
# bare_root.sh ROOT WORK PYTHON FOLDER...: inside ROOT, installs the wheel that is in WORK, and runs
# doctor and the example there. The FOLDERs hold PYTHON and its torch, and are all else that it sees.
# Run it as root, in a mount namespace of its own.
set -euo pipefail
root=$1 work=$2 python=$3

for folder in "${@:4}"; do
  if [[ $folder == /usr ]]; then
    # The system's Python: its folder would bring the compiler along.
    [[ -e $root/usr/bin/python3 ]] ||
      chroot "$root" apt-get install -qq -y --no-install-recommends python3
    continue
  fi
  mkdir -p "$root$folder"
  mount --bind -o ro "$folder" "$root$folder"
done
mount --bind "$work" "$root/tmp"
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"

chroot "$root" env -i PATH=/usr/bin PYTHONPATH=/tmp/site bash -euc '
  cd /tmp
  time "$0" -m pip install --no-index --no-deps --target site ./*.whl
  "$0" -m shoal doctor
  "$0" train_ddp.py' "$python"
