"""A GRPO loss over rollouts that share their prompts, with each shared token computed once."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tilesieve as ts
import tilesieve.integrations.transformers  # registers the name

PROMPTS, ROLLOUTS, VOCABULARY = 2, 4, 256
device = "cuda" if "sm80" in ts.backends() else "cpu"

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=128,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,
    initializer_range=0.1,
)
model = AutoModelForCausalLM.from_config(config, attn_implementation="tilesieve").to(device)


def random_tokens(most: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, (int(torch.randint(most // 2, most, ())),), device=device)


# Three levels: one system prompt, a question for each group, and the sampled answers.
system = random_tokens(100)
questions = [random_tokens(60) for _ in range(PROMPTS)]
answers = [random_tokens(40) for _ in range(PROMPTS * ROLLOUTS)]
sequences = [torch.cat([system, questions[n // ROLLOUTS], x]) for n, x in enumerate(answers)]
rewards = torch.rand(PROMPTS, ROLLOUTS, device=device)
advantages = ((rewards - rewards.mean(1, True)) / rewards.std(1, keepdim=True)).flatten()


def loss_and_gradient(logits: list[torch.Tensor]) -> tuple[float, torch.Tensor]:
    """`logits` are each sequence's. An answer's token is scored by the logits just before it."""
    scores = [
        -torch.nn.functional.cross_entropy(each[-len(answer) - 1 : -1].float(), answer)
        for each, answer in zip(logits, answers, strict=True)
    ]
    loss = -(advantages * torch.stack(scores)).mean()
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return loss.item(), torch.cat([x.flatten() for x in gradients])


with torch.autocast(device, torch.float16, enabled=device == "cuda"):
    packed = ts.pack_prefixes(sequences)
    row = model(packed.tokens, attention_mask=packed.mask, position_ids=packed.position_ids).logits
    shared = [row[0, indices] for indices in packed.indices]

    model.set_attn_implementation("sdpa")
    separate = [model(sequence[None]).logits[0] for sequence in sequences]

(loss, gradient), (plain_loss, plain_gradient) = map(loss_and_gradient, (shared, separate))
difference = (gradient - plain_gradient).norm() / plain_gradient.norm()
print(f"{sum(map(len, sequences))} tokens packed into {packed.tokens.numel()}")
print(f"loss {loss:.6f}; of the separate sequences {plain_loss:.6f}")
print(f"relative difference of the gradients, on {device}: {difference:.1e}")
