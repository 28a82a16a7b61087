#!/bin/bash
# Trains on several machines: the first RANK_NODES learn, and the others sample. docs/scale.md explains it.
#
#   sbatch --nodes=4 --gpus-per-node=8 examples/train.sbatch --task gsm8k --model Qwen/Qwen2.5-7B-Instruct
#
# The arguments go to `fastgrpo train`. Submit it from an activated environment, in a folder that all nodes share.
#SBATCH --job-name=fastgrpo
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# Five minutes before the time limit, the ranks save and stop. The same command goes on from there.
#SBATCH --signal=TERM@300
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
cards=${CARDS_PER_NODE:-$SLURM_GPUS_ON_NODE}
rank_nodes=${RANK_NODES:-$(((${#nodes[@]} + 1) / 3))}
width=${CARDS_PER_REPLICA:-1}
port=${FIRST_PORT:-29500}
if ((rank_nodes < 1 || rank_nodes >= ${#nodes[@]} || cards % width)); then
    echo "This needs a node that learns, a node that samples, and CARDS_PER_REPLICA that divides $cards." >&2
    exit 2
fi

# The dry run refuses a bad setting at once, and gives the replicas' command.
plan=$(fastgrpo train "$@" --dry-run --set rollout.servers=http://replica)
serve=$(sed -n 's/^# \(.*vllm serve .*\)/\1/p' <<<"$plan" | tail -n 1)
[[ $serve ]] || { echo "The dry run could not read the model." >&2; exit 1; }
VLLM_API_KEY=${VLLM_API_KEY:-$(python -c 'import secrets; print(secrets.token_hex())')}
export VLLM_API_KEY VLLM_NO_USAGE_STATS=1

# Slurm ends every step with the job. A replica that dies takes only itself along.
urls=()
replicas=()
for node in "${nodes[@]:rank_nodes}"; do
    for ((first = 0; first < cards; first += width)); do
        own_port=$((port + 1 + ${#urls[@]}))
        own_cards="\$(cut -d, -f$((first + 1))-$((first + width)) <<<\"\${CUDA_VISIBLE_DEVICES-}\")"
        srun --overlap --nodes=1 --ntasks=1 --nodelist="$node" --output="slurm-%j-replica-${#urls[@]}.out" \
            bash -c "CUDA_VISIBLE_DEVICES=$own_cards $serve --tensor-parallel-size $width --host $node --port $own_port" &
        replicas+=($!)
        urls+=("http://$node:$own_port")
    done
done
for at in "${!urls[@]}"; do
    until curl --silent --fail --noproxy '*' --max-time 5 --output /dev/null "${urls[at]}/health"; do
        kill -0 "${replicas[at]}" 2>/dev/null || { echo "Replica $at could not start. See its log." >&2; exit 1; }
        sleep 2
    done
done

# shellcheck disable=SC2016  # each node fills in its own number
srun --overlap --kill-on-bad-exit --nodes="$rank_nodes" --ntasks="$rank_nodes" \
    --nodelist="$(IFS=,; echo "${nodes[*]:0:rank_nodes}")" \
    bash -c 'exec torchrun --node-rank="$SLURM_PROCID" "$@"' - \
    --nnodes="$rank_nodes" --nproc-per-node="$cards" --master-addr="${nodes[0]}" --master-port="$port" \
    --shutdown-timeout=280 -m fastgrpo train "$@" --set rollout.servers="${urls[*]}"
