"""Sampling, PPO's policy loss and SAC's relaxed action, for Gaussian values followed by categorical branches.

A row of `outputs` holds the means, then the logits; branch b has those from `edges[b]` to `edges[b + 1]`.
`log_std` has one row for all, or one for each. `masks` has no rows when everything is allowed.
`log_p` and `p` are room for one row's choices.
"""

import math

import numpy as np

from recall_rl.agents.kernels.compile import kernel, routine

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@routine
def _log_softmax(
    outputs: np.ndarray, masks: np.ndarray, row: int, first: int, low: int, high: int, log_p: np.ndarray, p: np.ndarray
) -> None:
    top, total = -math.inf, 0.0
    for k in range(low, high):
        log_p[k] = outputs[row, first + k] if len(masks) == 0 or masks[row, k] else -math.inf
        if log_p[k] > top:
            top = log_p[k]
    for k in range(low, high):
        p[k] = math.exp(log_p[k] - top) if log_p[k] != top else 1.0
        total += p[k]
    shift = top + math.log(total)
    for k in range(low, high):
        log_p[k], p[k] = log_p[k] - shift, p[k] / total


@kernel
def choose(
    outputs: np.ndarray, log_std: np.ndarray, edges: np.ndarray, masks: np.ndarray, normal: np.ndarray,
    exponential: np.ndarray, log_p: np.ndarray, p: np.ndarray, actions: np.ndarray, log_probs: np.ndarray,
) -> bool:  # fmt: skip
    """Fill `actions` and `log_probs`; False if an output is not finite. Noise of 0 and 1 gives the likeliest action."""
    first, finite = log_std.shape[1], True
    for row in range(len(outputs)):
        log_prob, own = 0.0, row if len(log_std) > 1 else 0
        for j in range(first):
            actions[row, j] = outputs[row, j] + normal[row, j] * math.exp(log_std[own, j])
            log_prob -= 0.5 * normal[row, j] * normal[row, j] + log_std[own, j] + HALF_LOG_TWO_PI
            finite &= math.isfinite(actions[row, j])
        for branch in range(len(edges) - 1):
            low, high = edges[branch], edges[branch + 1]
            _log_softmax(outputs, masks, row, first, low, high, log_p, p)
            best, best_score = low, -math.inf
            for k in range(low, high):  # the largest probability over exponential noise is a categorical draw
                score = log_p[k] - math.log(exponential[row, k])
                if score > best_score:
                    best, best_score = k, score
            actions[row, first + branch] = best - low
            log_prob += log_p[best]
        log_probs[row] = log_prob
        finite &= math.isfinite(log_prob)
    return finite


@kernel
def clipped_policy_loss(
    outputs: np.ndarray, log_std: np.ndarray, edges: np.ndarray, masks: np.ndarray, actions: np.ndarray,
    old_log_probs: np.ndarray, advantages: np.ndarray, stakes: np.ndarray, clip_range: float, ent_coef: float,
    barrier_coef: float, log_p: np.ndarray, p: np.ndarray, d_outputs: np.ndarray, d_log_std: np.ndarray,
) -> tuple[float, float, float, float, float, float]:  # fmt: skip
    """Write the gradients of policy loss + stakes × (ent_coef × entropy loss + barrier_coef × barrier loss).

    It adds to `d_log_std`. Returns that sum, the three losses, the approximate KL divergence and the clipped fraction.
    """
    first, share = log_std.shape[1], 1 / len(outputs)
    loss = entropy = barrier = bonus = divergence = clipped = 0.0
    for row in range(len(outputs)):
        spreading, lifting = share * stakes[row] * ent_coef, share * stakes[row] * barrier_coef
        log_prob = 0.0
        for j in range(first):
            z = (actions[row, j] - outputs[row, j]) * math.exp(-log_std[0, j])
            log_prob -= 0.5 * z * z + log_std[0, j] + HALF_LOG_TWO_PI
            entropy += 0.5 + log_std[0, j] + HALF_LOG_TWO_PI
            bonus += spreading * (0.5 + log_std[0, j] + HALF_LOG_TWO_PI)
        for branch in range(len(edges) - 1):
            _log_softmax(outputs, masks, row, first, edges[branch], edges[branch + 1], log_p, p)
            log_prob += log_p[edges[branch] + int(actions[row, first + branch])]

        log_ratio = log_prob - old_log_probs[row]
        ratio = math.exp(log_ratio)
        held = 1 + clip_range if ratio > 1 + clip_range else 1 - clip_range if ratio < 1 - clip_range else ratio
        is_held = advantages[row] * held < advantages[row] * ratio
        loss -= advantages[row] * (held if is_held else ratio)
        divergence += ratio - 1 - log_ratio
        clipped += held != ratio
        d_log_prob = 0.0 if is_held else -advantages[row] * ratio * share

        for j in range(first):
            z = (actions[row, j] - outputs[row, j]) * math.exp(-log_std[0, j])
            d_outputs[row, j] = d_log_prob * z * math.exp(-log_std[0, j])
            d_log_std[j] += d_log_prob * (z * z - 1) - spreading
        for branch in range(len(edges) - 1):
            low, high = edges[branch], edges[branch + 1]
            branch_entropy = surprise = allowed = 0.0
            for k in range(low, high):
                if log_p[k] > -math.inf:
                    branch_entropy -= p[k] * log_p[k]
                    surprise, allowed = surprise - log_p[k], allowed + 1
            for k in range(low, high):
                slope = spreading * (log_p[k] + branch_entropy) + lifting - d_log_prob
                gradient = p[k] * slope - lifting / allowed
                d_outputs[row, first + k] = 0.0 if log_p[k] == -math.inf else gradient
            barrier += surprise / allowed
            d_outputs[row, first + low + int(actions[row, first + branch])] += d_log_prob
            entropy += branch_entropy
            bonus += spreading * branch_entropy - lifting * surprise / allowed
    return loss * share - bonus, loss * share, -entropy * share, barrier * share, divergence * share, clipped * share


@kernel
def relax(
    outputs: np.ndarray, log_std: np.ndarray, edges: np.ndarray, masks: np.ndarray, normal: np.ndarray,
    log_p: np.ndarray, p: np.ndarray, encoded: np.ndarray, entropies: np.ndarray,
) -> None:  # fmt: skip
    """Fill `encoded` with squashed samples and then probabilities, and `entropies` with one for each part."""
    first, parts = log_std.shape[1], entropies.shape[1]
    for row in range(len(outputs)):
        entropies[row, 0] = 0
        for j in range(first):
            noise = normal[row, j]
            encoded[row, j] = math.tanh(outputs[row, j] + noise * math.exp(log_std[row, j]))
            slope = np.float32(1) - encoded[row, j] * encoded[row, j]
            entropies[row, 0] += 0.5 * noise * noise + log_std[row, j] + HALF_LOG_TWO_PI + math.log(slope + 1e-6)
        for branch in range(len(edges) - 1):
            _log_softmax(outputs, masks, row, first, edges[branch], edges[branch + 1], log_p, p)
            entropy = 0.0
            for k in range(edges[branch], edges[branch + 1]):
                encoded[row, first + k] = p[k]
                entropy -= 0.0 if log_p[k] == -math.inf else encoded[row, first + k] * log_p[k]
            entropies[row, parts - len(edges) + 1 + branch] = entropy


@kernel
def relax_backward(
    log_std: np.ndarray, edges: np.ndarray, normal: np.ndarray, encoded: np.ndarray, entropies: np.ndarray,
    rows: np.ndarray, d_encoded: np.ndarray, d_entropies: np.ndarray, d_outputs: np.ndarray, d_log_std: np.ndarray,
) -> None:  # fmt: skip
    """`d_encoded` has a row for each of `rows`, and `d_entropies` [parts] holds for all of them."""
    first, parts = log_std.shape[1], entropies.shape[1]
    for index in range(len(rows)):
        row = rows[index]
        for j in range(first):
            value = encoded[row, j]
            slope = np.float32(1) - value * value
            d_outputs[row, j] = (d_encoded[index, j] - d_entropies[0] * 2 * value / (slope + 1e-6)) * slope
            d_log_std[row, j] = d_outputs[row, j] * normal[row, j] * math.exp(log_std[row, j]) + d_entropies[0]
        for branch in range(len(edges) - 1):
            low, high, part = first + edges[branch], first + edges[branch + 1], parts - len(edges) + 1 + branch
            mean = 0.0
            for k in range(low, high):
                mean += encoded[row, k] * d_encoded[index, k]
            for k in range(low, high):
                if encoded[row, k] > 0:
                    surprise = -math.log(encoded[row, k]) - entropies[row, part]
                    d_outputs[row, k] = encoded[row, k] * (d_encoded[index, k] - mean + d_entropies[part] * surprise)
