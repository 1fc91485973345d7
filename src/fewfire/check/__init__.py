"""What `fewfire check` finds out about a machine. Not public."""

from fewfire.check.about import about as about
from fewfire.check.cases import CASES as CASES
from fewfire.check.trials import TIMED as TIMED
from fewfire.check.trials import backend_for as backend_for
from fewfire.check.trials import outcome as outcome
