"""Each formula as a loop over single numbers. A sample is a dict of per-token sequences, with its `reward`."""

import statistics

import torch


def kl(a, b, kind, weight=1):
    d = a - b
    value = weight * {"k1": d, "k2": d * d / 2}.get(kind, torch.exp(-d) - 1 + d)
    return torch.clamp(value, -10, 10) if kind == "low_var_kl" else value


def old_of(sample, args):
    return sample["roll" if args.use_rollout_logprobs else "old"]


def advantages_and_returns(sample, args, kl_coef):
    mask, reward, count = sample["mask"], sample["reward"], len(sample["mask"])
    costs = [
        kl_coef * float(kl(old_of(sample, args)[t], sample["ref"][t], args.kl_loss_type)) if kl_coef else 0
        for t in range(count)
    ]
    if args.advantage_estimator not in ("ppo", "reinforce_plus_plus"):
        return [reward - cost for cost in costs], [reward - cost for cost in costs]
    advantages, ahead, next_value = [0.0] * count, 0.0, 0.0
    values = list(map(float, sample["values"])) if args.use_critic else [0.0] * count
    last = max((t for t in range(count) if mask[t]), default=None)
    for t in reversed(range(count)):
        if mask[t]:  # a masked token is no step
            delta = -costs[t] + reward * (t == last) + args.gamma * next_value - values[t]
            ahead, next_value = delta + args.gamma * (args.lambd if args.use_critic else 1) * ahead, values[t]
        advantages[t] = ahead
    return advantages, [advantage + value for advantage, value in zip(advantages, values, strict=True)]


def add_advantages(samples, args):
    for sample in samples:
        sample["advantages"], sample["returns"] = advantages_and_returns(sample, args, args.kl_coef)
        if args.use_critic:
            _, sample["returns"] = advantages_and_returns(sample, args, kl_coef=0)
        for t in range(len(sample["mask"]) * args.use_opd):
            sample["advantages"][t] -= args.opd_kl_coef * float(old_of(sample, args)[t] - sample["teacher"][t])
    if args.normalize_advantages:
        trained = [a for sample in samples for a, m in zip(sample["advantages"], sample["mask"], strict=True) if m]
        mean, scale = statistics.mean(trained), (statistics.variance(trained) + 1e-8) ** 0.5
        for sample in samples:
            sample["advantages"] = [(a - mean) / scale for a in sample["advantages"]]
    if args.advantage_clip:
        for sample in samples:
            sample["advantages"] = [
                max(-args.advantage_clip, min(a, args.advantage_clip)) for a in sample["advantages"]
            ]


def token_losses(sample, args):
    """`lp` and `entropy` carry the gradient."""
    lp, mask = sample["lp"], sample["mask"]
    if args.loss_type == "sft_loss":
        return [-value for value in lp]
    old, losses = old_of(sample, args), []
    mean_q = sum((old[t] - lp[t]) * mask[t] for t in range(len(mask))) / max(sum(mask), 1)
    for t, advantage in enumerate(sample["advantages"]):
        rho = torch.exp(-mean_q if args.advantage_estimator == "gspo" else lp[t] - old[t])
        bounded = torch.clamp(rho, 1 - args.eps_clip, 1 + args.eps_clip_high)
        if args.advantage_estimator == "cispo":
            loss = -bounded.detach() * advantage * lp[t]
        else:
            loss = max(-rho * advantage, -bounded * advantage)
            if args.eps_clip_c and advantage < 0:
                loss = min(loss, -args.eps_clip_c * advantage)
        if args.use_opsm and advantage < 0 and mean_q > args.opsm_delta:
            loss = loss * 0
        if args.use_tis or args.get_mismatch_metrics:
            weight = float(torch.exp(sample["old"][t] - sample["roll"][t]))
            inside = max(args.tis_clip_low, min(weight, args.tis_clip))
            loss = loss * (0 if "icepop" in str(args.custom_tis_function_path) and inside != weight else inside)
        loss = loss - args.entropy_coef * sample["entropy"][t]
        if args.kl_loss_coef:
            weight = torch.exp(lp[t] - old[t]) if args.use_unbiased_kl else 1
            loss = loss + args.kl_loss_coef * kl(lp[t], sample["ref"][t], args.kl_loss_type, weight)
        losses.append(loss)
    return losses


def value_losses(values, sample, returns, args):
    return [
        max((new - target) ** 2, (old + torch.clamp(new - old, -args.value_clip, args.value_clip) - target) ** 2)
        for new, old, target in zip(values, sample["values"], returns, strict=True)
    ]


def step_loss(samples, losses, args):
    """`losses` has a list for each sample. A sample's `divisor`, if it has one, stands for its mask's sum.

    Its `mask_of_the_step` is its mask before a correction within the loss rejected tokens.
    """
    sums = [
        sum(x * m for x, m in zip(own, item["mask"], strict=True)) for own, item in zip(losses, samples, strict=True)
    ]
    counts = [sample.get("divisor", sum(sample["mask"])) for sample in samples]
    if args.calculate_per_token_loss:
        return sum(sums) / sum(counts)
    trained = sum(any(sample.get("mask_of_the_step", sample["mask"])) for sample in samples)
    return sum(total / max(count, 1) for total, count in zip(sums, counts, strict=True)) / trained
