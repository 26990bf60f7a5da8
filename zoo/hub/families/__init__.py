"""The families, by the `model_type` of their config.json."""

from zoo.hub.families.deepseek_v3 import DEEPSEEK_V3
from zoo.hub.families.glm4_moe import GLM4_MOE
from zoo.hub.families.gpt_oss import GPT_OSS
from zoo.hub.families.granitemoe import GRANITEMOE
from zoo.hub.families.llama import LLAMA
from zoo.hub.families.mixtral import MIXTRAL
from zoo.hub.families.olmoe import OLMOE
from zoo.hub.families.qwen2_moe import QWEN2_MOE
from zoo.hub.families.qwen3_moe import QWEN3_MOE

# Where several fit a model equally well, export takes the first.
FAMILIES = {
    family.model_type: family
    for family in (LLAMA, QWEN3_MOE, MIXTRAL, QWEN2_MOE, OLMOE, GRANITEMOE, GLM4_MOE, DEEPSEEK_V3, GPT_OSS)
}
