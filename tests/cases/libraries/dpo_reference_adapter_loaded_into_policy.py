"""DPO on a LoRA model that gets reference log-probs by loading the SFT adapter weights for a moment."""
# kind: saved-modified
# rewrite: fix
# verify: verified
# compare: q_proj.lora_A['default'].weight; q_proj.lora_B['default'].weight.grad; loss

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from contextlib import contextmanager
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers import LlamaConfig, LlamaForCausalLM
torch.manual_seed(0)

base = LlamaForCausalLM(LlamaConfig(vocab_size=40, hidden_size=16, intermediate_size=32,
                                    num_hidden_layers=2, num_attention_heads=2,
                                    initializer_range=0.2, use_cache=False))
model = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"],
                                        init_lora_weights=False))
q_proj = base.model.layers[1].self_attn.q_proj
opt = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
pairs = [torch.randint(40, (4, 7)) for _ in range(2)]   # two chosen rows, then two rejected

def snapshot():
    state = get_peft_model_state_dict(model, save_embedding_layers=False)
    return {k: v.clone() for k, v in state.items()}

sft_adapter = snapshot()

@contextmanager
def reference_weights():
    current = snapshot()
    set_peft_model_state_dict(model, sft_adapter)  # <- writes
    yield
    set_peft_model_state_dict(model, current)  # <- writes

def sequence_logp(ids):
    logits = model(input_ids=ids).logits[:, :-1]  # <- saves
    return logits.log_softmax(-1).gather(2, ids[:, 1:, None]).sum((1, 2))

# %% check
for ids in pairs:
    policy_logp = sequence_logp(ids)
    with torch.no_grad(), reference_weights():
        ref_logp = sequence_logp(ids)
    chosen, rejected = (policy_logp - ref_logp).chunk(2)
    loss = -F.logsigmoid(0.1 * (chosen - rejected)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
