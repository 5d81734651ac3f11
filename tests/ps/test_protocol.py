"""A shard and a client from different releases must agree on the names of what they send."""

import pytest

from servecore import _core, ps
from servecore.ps import messages, specs

DECISION = messages.Decision()
TABLE = specs.TableSpec("t", ps.SGD(1), 1, 0, 0)


# The names are those that release 0.1.0 sends, below `servecore.ps`.
@pytest.mark.parametrize(
    ("value", "name"),
    [
        (DECISION, "messages.Decision(tick,step,tickets,restored)"),
        (messages.MeetResult(DECISION), "messages.Verdict(decision,task,failure)"),
        (messages.Joined(1, DECISION), "messages.Joined(serial,decision)"),
        (messages.Stage(None, 1, {}), "messages.Stage(decision,ticket,gradients)"),
        (messages.Saved(TABLE, 0, 0), "messages.Saved(spec,updates,start)"),
        (TABLE, "specs.TableSpec(name,optimizer,dim,seed,scale)"),
        (ps.SGD(1), "optimizers.SGD(lr,weight_decay,schedule,momentum)"),
        (ps.StepDecay(1), "schedules.StepDecay(every,gamma,warmup)"),
    ],
)
def test_a_record_keeps_its_name_on_the_wire(value, name):
    assert f"servecore.ps.{name}".encode() in _core.encode(value)
