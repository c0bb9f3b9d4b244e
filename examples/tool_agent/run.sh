#!/usr/bin/env bash
# REINFORCE++ on an agent that takes several turns with a calculator, whose output is not trained on.
source "$(dirname "$0")/../common.sh"

exec "$PYTHON" train.py "${COMMON_ARGS[@]}" "${ADDITION_ARGS[@]}" \
    --custom-generate-function-path examples.tool_agent.agent.generate --custom-config-path examples/tool_agent/agent.yaml \
    --custom-rm-path examples.tool_agent.agent.reward --rollout-max-response-len 128 --log-multi-turn \
    --advantage-estimator reinforce_plus_plus --normalize-advantages \
    "$@"
