"""What Transformers computes. Only the tests that may use PyTorch import this."""

import torch
import transformers

transformers.logging.disable_progress_bar()


def load(folder, dtype=torch.float32, device="cpu"):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager" if dtype == torch.float32 else None,
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model.to(device)


@torch.no_grad()
def distributions(model, tokens, first=1):
    """The log-distribution of each token from position `first` on, as a tensor of float32."""
    ids = torch.tensor([[int(token) for token in tokens]], device=model.device)
    return model(ids, use_cache=False).logits[0, first - 1 : -1].float().log_softmax(-1)


def greedy(model, prompt, count, stop=()):
    """The prompt and up to `count` best next tokens."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(distributions(model, [*tokens, 0], len(tokens)).argmax()))
        if tokens[-1] in stop:
            break
    return tokens


def sampling_odds(model, prompt, settings):
    """The probabilities from which generate() draws the token after the prompt."""
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
        pad_token_id=0,
        **{"top_k": 0} | settings,
    )
    return output.scores[0][0].softmax(-1).numpy()
