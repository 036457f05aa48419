#!/usr/bin/env bash
# Times a speech model on one GPU at its published size, with random weights and 375 frames (30 s) a reply.
#   benches/gpu_speech.sh voxtral|qwen3-omni MODEL [CLIENTS]
# MODEL needs only its config file. OMNISTAGE names the program.
set -euo pipefail
program=${OMNISTAGE:-$(dirname "$0")/../target/release/omnistage}
frames='"stages": {"talker": {"max_tokens": 375, "ignore_eos": true}}'
case $1 in
  voxtral) characters=500 workload=(--workload speech --extra "{$frames}") ;;
  # Under random weights a character is a token, and the chat template adds about ten.
  qwen3-omni) characters=90 workload=(--max-tokens 100 --extra "{\"ignore_eos\": true, $frames}") ;;
  *) echo "the first argument must be voxtral or qwen3-omni" >&2 && exit 2 ;;
esac

folder=$(mktemp -d)
"$program" serve "$2" --device cuda --random-weights --port 0 2>"$folder/log" &
server=$!
trap 'kill $server; wait; rm -r "$folder"' EXIT
until grep 'ready in' "$folder/log"; do
  kill -0 $server 2>/dev/null || { cat "$folder/log" >&2 && exit 1; }
  sleep 0.1
done

for clients in ${3:-1 32}; do
  # Fresh random words, so that no prompt is in the prefix cache.
  awk -v seed="$RANDOM" -v size=$characters 'BEGIN {
    srand(seed); count = split("the a quiet river runs past old mill and under stone bridge while birds sing", words)
    for (line = 0; line < 1000; line++) {
      for (text = ""; length(text) < size;) text = text words[1 + int(rand() * count)] " "
      print substr(text, 1, size)
    }
  }' >"$folder/prompts"
  "$program" bench --url "$(grep -o 'http://[0-9.:]*' "$folder/log")" "${workload[@]}" --prompts "$folder/prompts" \
    --clients "$clients" --requests $((3 * clients))
done
