# What .ci/run and .ci/full share.
export AWS_EC2_METADATA_DISABLED=true AWS_ACCESS_KEY_ID=testing AWS_SECRET_ACCESS_KEY=testing123 HF_HUB_OFFLINE=1

# Usage: check TITLE COMMAND...
check() {
  printf '\n== %s\n' "$1"
  "${@:2}"
  printf '== passed, %d min %d s after the start\n' $((SECONDS / 60)) $((SECONDS % 60))
}
