"""A GPT-2 with its cache, written in ONNX's text form around the published weights. Exporting takes far longer."""

from pathlib import Path

import onnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

_LAYERS = 6
_LAYER = """
    a# = LayerNormalization(x#, h#_ln_1_weight, h#_ln_1_bias)
    b# = MatMul(a#, h#_attn_c_attn_weight) c# = Add(b#, h#_attn_c_attn_bias)
    q#, k#, v# = Split<axis = 2, num_outputs = 3>(c#)
    d#, present_{0}, present_{1} = Attention<q_num_heads = 12, kv_num_heads = 12>(q#, k#, v#, seen, past_{0}, past_{1})
    e# = MatMul(d#, h#_attn_c_proj_weight) f# = Add(e#, h#_attn_c_proj_bias) g# = Add(x#, f#)
    i# = LayerNormalization(g#, h#_ln_2_weight, h#_ln_2_bias)
    j# = MatMul(i#, h#_mlp_c_fc_weight) l# = Add(j#, h#_mlp_c_fc_bias) m# = Gelu<approximate = "tanh">(l#)
    n# = MatMul(m#, h#_mlp_c_proj_weight) o# = Add(n#, h#_mlp_c_proj_bias) x{2} = Add(g#, o#)
"""
_MODEL = """<ir_version: 11, opset_import: ["": 23]>
gpt2 (int64[B, N] input_ids, int64[B, T] attention_mask, int64[B, N] position_ids, {pasts})
    => (float[B, N, 50257] logits, {presents})
<int64 one = {{1}}, int64[2] for_queries = {{1, 3}}, int64[2] for_keys = {{1, 2}}>
{{
    words = Gather(wte_weight, input_ids) places = Gather(wpe_weight, position_ids) x0 = Add(words, places)
    counts = CumSum<exclusive = 1>(attention_mask, one) keys = Unsqueeze(counts, for_keys)
    queries = Unsqueeze(position_ids, for_queries) seen = LessOrEqual(keys, queries)
    {layers}
    last = LayerNormalization(x{count}, ln_f_weight, ln_f_bias) head = Transpose(wte_weight) logits = MatMul(last, head)
}}"""


def write(path: Path, repository: str) -> None:
    """For prompts without padding."""
    text = _MODEL.format(
        pasts=", ".join(f"float[B, 12, P, 64] past_{n}" for n in range(2 * _LAYERS)),
        presents=", ".join(f"float[B, 12, T, 64] present_{n}" for n in range(2 * _LAYERS)),
        layers="".join(_LAYER.format(2 * n, 2 * n + 1, n + 1).replace("#", str(n)) for n in range(_LAYERS)),
        count=_LAYERS,
    )
    model = onnx.parser.parse_model(text)
    for name, array in load_file(hf_hub_download(repository, "model.safetensors")).items():
        if (name := name.removeprefix("transformer.").replace("h.", "h").replace(".", "_")) in text:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    onnx.save(model, path)
