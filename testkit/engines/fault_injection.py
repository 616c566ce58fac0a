"""A vLLM worker extension that injects a fault into a running unquantized model, on the CPU platform."""

import torch


class FaultInjector:
    _undo = ()

    def inject(self, fault):
        """Replace the current fault. `fault` is "none", or the name of a method below followed by its arguments."""
        for step in reversed(self._undo):
            step()
        self._undo = []
        name, *numbers = fault.split()
        if name != "none":
            with torch.inference_mode():
                getattr(self, f"_{name}")(*map(float, numbers))

    def _layers(self):
        return self.get_model().model.layers

    def _change(self, tensor, change):
        before = tensor.clone()
        self._undo.append(torch.inference_mode()(lambda: tensor.copy_(before)))
        change(tensor)

    def _replace_kernel(self, name, wrapper):
        kernel = getattr(torch.ops._C, name)
        self._undo.append(lambda: setattr(torch.ops._C, name, kernel))
        setattr(torch.ops._C, name, lambda *arguments: wrapper(kernel, list(arguments)))

    def _scale_output(self, module, gain):
        def scaled(_module, _inputs, output):
            return output * gain

        self._undo.append(module.register_forward_hook(scaled).remove)

    def _weak_layer(self, number, gain):
        layer = self._layers()[int(number)]
        self._scale_output(getattr(layer, "block_sparse_moe", None) or layer.mlp, gain)

    def _weak_experts(self, gain):
        """Scale every layer's MoE block, or its MLP in a dense model."""
        for number in range(len(self._layers())):
            self._weak_layer(number, gain)

    def _rotary_base(self, base):
        rotary = next(m for m in self.get_model().modules() if hasattr(m, "cos_sin_cache") or hasattr(m, "inv_freq"))
        # vLLM runs some architectures on Transformers' classes, which keep frequencies and no table.
        if not hasattr(rotary, "cos_sin_cache"):
            pairs = len(rotary.inv_freq)
            self._change(rotary.inv_freq, lambda frequencies: frequencies.copy_(base ** -(torch.arange(pairs) / pairs)))
            return
        positions, pairs = len(rotary.cos_sin_cache), rotary.cos_sin_cache.shape[1] // 2
        angles = torch.outer(torch.arange(positions), base ** -(torch.arange(pairs) / pairs))
        self._change(rotary.cos_sin_cache, lambda table: table.copy_(torch.cat([angles.cos(), angles.sin()], -1)))

    def _with_router_weights(self, change):
        def mix(kernel, arguments):
            arguments[6] = change(arguments[6], arguments[7], len(arguments[2]))
            kernel(*arguments)

        self._replace_kernel("cpu_fused_moe", mix)

    def _silent_experts(self, share):
        self._with_router_weights(lambda weights, chosen, count: weights * (chosen >= share * count))

    def _router_weight_twice(self):
        self._with_router_weights(lambda weights, *_: weights**2)

    def _dropped_up_scale(self, spread):
        """Simulate the up projection using the gate's scale, which is off by up to `spread` times. The output is linear
        in it.
        """
        generator = torch.Generator().manual_seed(0)
        ratios = spread ** (2 * torch.rand(1024, generator=generator) - 1)
        self._with_router_weights(lambda weights, chosen, _: weights * ratios[chosen])

    def _weak_decoding(self, gain, min_requests=1):
        """Scale the attention output in decode-only batches of at least `min_requests` requests."""

        def attend(kernel, arguments):
            kernel(*arguments)
            new_tokens = arguments[4].diff()
            if len(new_tokens) >= min_requests and new_tokens.max() == 1:
                arguments[3].mul_(gain)

        self._replace_kernel("cpu_attention_with_kv_cache", attend)

    def _short_window(self, tokens):
        def attend(kernel, arguments):
            arguments[9] = int(tokens)
            kernel(*arguments)

        self._replace_kernel("cpu_attention_with_kv_cache", attend)
