"""Statistics of past iterations, for queries. Planning never reads them, so their loss affects no job."""

from schedd.control.history.delays import StartDelay, format_delay
from schedd.control.history.recorder import History
from schedd.control.history.totals import JobTotals
from schedd.control.history.utilization import UtilizationSample

__all__ = ["History", "JobTotals", "StartDelay", "UtilizationSample", "format_delay"]
