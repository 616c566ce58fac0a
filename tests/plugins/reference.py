"""Greedy decoding by Transformers, the reference for the CPU platform."""

import json
import subprocess
import sys


def greedy_tokens(python, checkpoint, prompts, count):
    request = json.dumps([str(checkpoint), prompts, count])
    answer = subprocess.run([python, __file__, request], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(answer.stdout.splitlines()[-1])


def _generate(checkpoint, prompts, count):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        yield model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs.input_ids.shape[1] :].tolist()


if __name__ == "__main__":
    print(json.dumps(list(_generate(*json.loads(sys.argv[1])))))
