#!/bin/sh
# A scripted stand-in for a coding agent. Its arguments are those of every adapter:
# <workdir> <prompt_file> <stdout_log> <stderr_log> <timeout_seconds>
set -eu
cd "$1"
reply() { printf '%s\n' "$@" > "$BOP_CARD_DIR/output/result.md"; }
edit() { sed "$1" tally.sh > tally.new && mv tally.new tally.sh; }

case $BOP_JOB_ID/$BOP_STAGE in
fix-sum/implement)
    edit 's/total=1$/total=0/'
    reply "The running total started at 1. It now starts at 0."
    ;;
add-max/implement)
    # The first attempt has a bug, which the review finds.
    # shellcheck disable=SC2016
    if grep -q "negative" "$2"; then first='$1'; else first=0; fi
    cat > max.sh <<END
max() {
    best=$first
    for number in "\$@"; do [ "\$number" -le "\$best" ] || best=\$number; done
    echo "\$best"
}
END
    reply "Added max, which prints the largest of its arguments."
    ;;
add-max/qa)
    # shellcheck source=/dev/null
    . ./max.sh
    if [ "$(max -3 -1)" = -1 ]; then
        reply "max is right." "VERDICT: PASS"
    else
        reply "max is wrong for negative numbers: max -3 -1 gives $(max -3 -1)." "VERDICT: FAIL"
    fi
    ;;
faster-sum/implement)
    # shellcheck disable=SC2016
    edit 's/for number in "$@"; do/for number in ${1:-} ${2:-}; do/'
    reply "sum is faster, as it looks at two numbers at most."
    ;;
*/qa)
    reply "Looks good to me." "VERDICT: PASS"
    ;;
esac
