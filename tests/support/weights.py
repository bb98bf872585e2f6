"""Changes a running engine's weights in memory, as a failing device would."""

import torch


def change_weights(engine, factor=-1.0):
    """Multiplies half of one norm's weights in the first layer. Twice -1 restores them."""
    if hasattr(engine, "runner"):
        norm = engine.runner.model._layers[0]._mlp_norm
        _scale(getattr(norm, "weight", norm), factor)
    else:
        (model,) = engine._executor._executor.collective_rpc("get_model")
        _scale(model.model.layers[0].post_attention_layernorm.weight, factor)


@torch.inference_mode()
def _scale(weight, factor):
    weight[::2] *= factor
