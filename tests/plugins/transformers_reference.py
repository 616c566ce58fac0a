"""What Transformers says, the reference for the CPU platform. The engine's interpreter runs this file."""

import json
import subprocess
import sys


def _ask(python, *request):
    answer = subprocess.run([python, __file__, json.dumps(request)], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(answer.stdout.splitlines()[-1])


def greedy_tokens(python, checkpoint, prompts, count):
    return _ask(python, "_greedy", str(checkpoint), prompts, count)


def build_small_moe(python, tokenizer, folder, prompts, count, penalty):
    """Saves a random model. Returns, for each prompt, its greedy tokens with and without a repetition penalty, the
    log-probability of each token of the prompt and the greedy reply, and the logits of the likeliest first tokens."""
    return _ask(python, "_build", tokenizer, str(folder), prompts, count, penalty)


def _generate(model, ids, count, **options):
    return model.generate(ids, do_sample=False, max_new_tokens=count, **options)[0, ids.shape[1] :].tolist()


def _greedy(checkpoint, prompts, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    return [_generate(model, tokenizer(prompt, return_tensors="pt").input_ids, count) for prompt in prompts]


def _build(checkpoint, folder, prompts, count, penalty):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    torch.manual_seed(0)
    # The kernels that the demo's dense model never reaches: experts, and a sliding window.
    config = transformers.MixtralConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=8,
        initializer_range=0.2,
        max_position_embeddings=256,
    )
    model = transformers.MixtralForCausalLM(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return [_describe(model, tokenizer(prompt, return_tensors="pt").input_ids, count, penalty) for prompt in prompts]


def _describe(model, ids, count, penalty):
    greedy = _generate(model, ids, count)
    whole = torch.cat([ids[0], torch.tensor(greedy)])
    logits = model(whole[None]).logits[0, :-1]
    likeliest = logits[ids.shape[1] - 1].topk(4)
    return {
        "greedy": greedy,
        "penalised": _generate(model, ids, count, repetition_penalty=penalty),
        "logprobs": logits.log_softmax(-1).gather(1, whole[1:, None])[:, 0].tolist(),
        "likeliest": list(zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True)),
    }


if __name__ == "__main__":
    import torch
    import transformers

    function, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[function](*arguments)))
