#!/bin/sh
# A plain worker, as docs/format.md specifies one. From the top of a repository:
#     worker.sh TARGET COMMAND...
# It sees one card through, with COMMAND as the agent, or exits with 3 if none is ready for it.
set -eu
now() { date -u +%Y-%m-%dT%H:%M:%SZ; }
started=$(now) repo=$(pwd -P) board=$(pwd -P)/.cards target=$1
shift
[ ! -e "$board/format_version" ] || [ "$(cat "$board/format_version")" = 1 ] ||
    { echo "the board is not of version 1" >&2; exit 1; }

# The script stays inside the card's folder, so relative paths follow the card as it moves.
lock() { exec 8< . && flock 8 && [ "$(env pwd -P)" = "$board/$1/$name" ]; }
unlock() { exec 8<&-; }
move() { mkdir -p "$board/$2" && mv "$board/$1/$name" "$board/$2/"; }
beat() {
    jq -n --argjson pid $$ --arg started "$started" --arg now "$(now)" --arg host "$(uname -n)" \
        '{run_id: "\($host)-\($pid)-\($started)", $pid, pid_start_time: $started, started_at: $started,
          heartbeat_at: $now, $host}' > logs/.lease && mv logs/.lease logs/lease.json
}
# shellcheck disable=SC2016 # The dollars are jq's.
ours='select((.format_version // 1) == 1 and (.stage // .stage_chain[0] // "implement") == "implement"
        and .stage_providers.implement == "shell" and (.depends_on | length) == 0
        and .poker_round == null and (.quarantined | not))
    | .worktree_branch // "job/\(.job // .id // ($name | sub("^[🂠-🃵]-"; "") | rtrimstr(".jobcard")))"'
has_task() {
    for template in "$board"/templates/*/spec.md; do ! cmp -s spec.md "$template" || return 1; done
    grep -qs '[^[:space:]]' spec.md
}
claim() {
    cd "$board/pending/$name" 2> /dev/null && lock pending && has_task &&
        branch=$(jq -er --arg name "$name" "$ours" meta.json) && [ "$branch" != "$target" ] &&
        mkdir -p logs output && exec 9< logs && flock 9 && rm -f logs/kill output/run.json output/result.md &&
        beat && echo $$ > logs/pid && move pending running
}

claimed=
for card in "$board"/pending/*.jobcard; do
    name=${card##*/}
    claim && claimed=yes && break
done
unlock
[ "$claimed" ] || exit 3
(while sleep 5 && kill -0 $$; do beat; done) 9<&- 2> /dev/null &
heart=$!
trap 'kill $heart' EXIT

work=$(mktemp -d)
git clone -q --shared --branch "$target" "$repo" "$work"
if git -C "$work" show-ref -q --verify "refs/remotes/origin/$branch"; then git -C "$work" checkout -q "origin/$branch"; fi
{ cat spec.md; [ ! -e input/findings.md ] || cat input/findings.md; } > logs/prompt.md
(cd "$work" && exec "$@") < logs/prompt.md > output/result.md 2>> logs/stderr.log 9<&- &
agent=$!
trap 'kill $agent' TERM
if wait $agent; then state='done'; else state=failed; fi

git -C "$work" add -A
git -C "$work" commit -q --allow-empty -m "Work on $name"
git -C "$work" push -q origin "HEAD:refs/heads/$branch"
rm -rf "$work"
# Whoever killed the card reaps it, and records why it failed.
if [ ! -e logs/kill ] && lock running; then move running $state; fi
