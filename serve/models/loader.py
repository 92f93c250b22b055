"""Builds the decoder: which tensors make each weight, and what shape they must have."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from serve.kernels.protocol import Kernels, Linear, Norm, QKNorm
from serve.models.checkpoint import TensorSource
from serve.models.decoder import Attention, Decoder, FeedForward, Layer, Mixture, SharedExpert
from serve.models.spec import LayerSpec, MixtureSpec, ModelSpec


class Loader:
    def __init__(
        self, spec: ModelSpec, source: TensorSource, kernels: Kernels, dtype: torch.dtype
    ) -> None:
        self._spec, self._source, self._kernels, self._dtype = spec, source, kernels, dtype

    def load(self, max_length: int) -> Decoder:
        spec = self._spec
        # The largest tensors come first, while there is most room for their second copy.
        embedding = self._linear("model", {"embed_tokens": spec.vocab_size}, spec.hidden_size)
        head = embedding if self._head_is_embedding() else self._head()
        rope = torch.from_numpy(spec.rope.table(max_length)).to(self._kernels.device)
        layers = [self._layer(f"model.layers.{i}", s, rope) for i, s in enumerate(spec.layers)]
        final_norm = self._norm("model.norm", spec.multipliers.logits)
        self._source.check_all_read()
        return Decoder(spec, self._kernels, embedding, layers, final_norm, head)

    def _head_is_embedding(self) -> bool:
        """A tied model may store its head too. As in transformers, it counts if it differs."""
        if not self._spec.tied_embeddings or "lm_head.weight" not in self._source:
            return self._spec.tied_embeddings
        shape = self._spec.vocab_size, self._spec.hidden_size
        head = self._source.read("lm_head.weight", *shape)
        return torch.equal(head, self._source.read("model.embed_tokens.weight", *shape))

    def _head(self) -> Linear:
        self._source.unmap()
        weight = self._source.read("lm_head.weight", self._spec.vocab_size, self._spec.hidden_size)
        return self._kernels.pack_linear(weight.to(self._dtype), None)

    def _layer(self, prefix: str, layer: LayerSpec, rope: Tensor) -> Layer:
        self._source.unmap()
        mlp = f"{prefix}.mlp"
        return Layer(
            self._norm(f"{prefix}.input_layernorm"),
            self._attention(f"{prefix}.self_attn", layer.window, rope),
            self._norm(f"{prefix}.post_attention_layernorm"),
            self._mixture(mlp, layer.mixture)
            if layer.mixture
            else self._feed_forward(mlp, self._spec.inner_size),
        )

    def _attention(self, prefix: str, window: int | None, rope: Tensor) -> Attention:
        spec = self._spec
        width, kv_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        parts = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
        qk_norm = None
        if spec.qk_norm:
            per_head = spec.qk_norm == "head"
            qk_norm = QKNorm(
                self._vector(f"{prefix}.q_norm.weight", spec.head_size if per_head else width),
                self._vector(f"{prefix}.k_norm.weight", spec.head_size if per_head else kv_width),
                spec.norm_epsilon,
            )
        qkv = self._fused(prefix, "qkv_proj", parts)
        return Attention(
            qkv=self._linear(prefix, qkv, spec.hidden_size, spec.qkv_bias),
            qk_norm=qk_norm,
            output=self._linear(prefix, {"o_proj": spec.hidden_size}, width, spec.output_bias),
            rope=rope,
            scale=spec.multipliers.attention,
            window=window,
        )

    def _feed_forward(self, prefix: str, inner: int) -> FeedForward:
        hidden, bias = self._spec.hidden_size, self._spec.mlp_bias
        gate_up = self._fused(prefix, "gate_up_proj", {"gate_proj": inner, "up_proj": inner})
        return FeedForward(
            self._linear(prefix, gate_up, hidden, bias, gated=True),
            self._linear(prefix, {"down_proj": hidden}, inner, bias),
        )

    def _mixture(self, prefix: str, mixture: MixtureSpec) -> Mixture:
        hidden, inner, count = self._spec.hidden_size, mixture.inner_size, mixture.experts

        def each_expert(stacked: str, parts: Mapping[str, int], inputs: int) -> Iterator[Tensor]:
            name = f"{prefix}.experts.{stacked}"
            for expert in range(count):
                if name in self._source:
                    weight = self._source.read(name, count, sum(parts.values()), inputs)[expert]
                else:
                    weight = self._joined(f"{prefix}.experts.{expert}", parts, "weight", inputs)
                yield weight.to(self._dtype)

        experts = self._kernels.pack_experts(
            each_expert("gate_up_proj", {"gate_proj": inner, "up_proj": inner}, hidden),
            each_expert("down_proj", {"down_proj": hidden}, inner),
        )
        shared = None
        if mixture.shared_size:
            shared = SharedExpert(
                self._feed_forward(f"{prefix}.shared_expert", mixture.shared_size),
                self._linear(prefix, {"shared_expert_gate": 1}, hidden),
            )
        placement = torch.arange(count, dtype=torch.int32, device=self._kernels.device)
        return Mixture(
            mixture, self._linear(prefix, {"gate": count}, hidden), experts, placement, shared
        )

    def _fused(self, prefix: str, name: str, parts: Mapping[str, int]) -> Mapping[str, int]:
        """`parts`, or one tensor of all their rows if the checkpoint stores them as `name`."""
        return {name: sum(parts.values())} if f"{prefix}.{name}.weight" in self._source else parts

    def _linear(
        self,
        prefix: str,
        parts: Mapping[str, int],
        inputs: int,
        bias: bool = False,
        gated: bool = False,
    ) -> Linear:
        """One weight from tensors that share their input. `parts` gives each one's rows."""
        weight = self._joined(prefix, parts, "weight", inputs).to(self._dtype)
        offsets = self._joined(prefix, parts, "bias") if bias else None
        return self._kernels.pack_linear(weight, offsets, gated)

    def _joined(self, prefix: str, parts: Mapping[str, int], kind: str, *inputs: int) -> Tensor:
        tensors = [
            self._source.read(f"{prefix}.{name}.{kind}", rows, *inputs)
            for name, rows in parts.items()
        ]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def _norm(self, prefix: str, scale: float = 1.0) -> Norm:
        weight = self._vector(f"{prefix}.weight", self._spec.hidden_size)
        return Norm(weight * scale, self._spec.norm_epsilon)

    def _vector(self, name: str, size: int) -> Tensor:
        return self._source.read(name, size).to(self._kernels.device, torch.float32, copy=True)
