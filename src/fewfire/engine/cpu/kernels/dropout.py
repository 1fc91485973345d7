"""Dropout's factor for each entry."""

from fewfire.engine.cpu.jobs import Dropout
from fewfire.engine.cpu.kernels.keys import row_keys, unit_keys
from fewfire.engine.cpu.kernels.sharing import even_share


def dropout_scale(job: Dropout, round: int, part: int, parts: int, worker: int) -> None:
    first, last = even_share(job.rows, part, parts)
    offsets, indices, scale, kept = job.scale.offsets, job.scale.indices, job.scale.values, job.kept[0]
    for row in range(first, last):
        sample = row % job.batch
        key = row_keys(job.seed[sample], job.step[sample] + row // job.batch)
        if offsets:
            for entry in range(offsets[row], offsets[row + 1]):
                scale[entry] = kept * (unit_keys(key, indices[entry]) >= job.least_key)
        else:
            for unit in range(job.units):
                scale[row * job.units + unit] = kept * (unit_keys(key, unit) >= job.least_key)
