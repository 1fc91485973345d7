"""Training on several processes: pipelines and sharded layers, on `torch.distributed`."""

from fewfire.distributed._channel import Peers as Peers
from fewfire.distributed._channel import RankError
from fewfire.distributed._launch import launch
from fewfire.distributed._launch import supervise as supervise
from fewfire.distributed._launch import tell as tell
from fewfire.distributed._membership import join
from fewfire.distributed._partition import balance
from fewfire.distributed._pipeline import Pipeline
from fewfire.distributed._sharded import Sharded
from fewfire.distributed._sharded_model import gradient_norm, shard, unshard

__all__ = [
    "Pipeline",
    "RankError",
    "Sharded",
    "balance",
    "gradient_norm",
    "join",
    "launch",
    "shard",
    "unshard",
]
