"""A coordinator and a client from different releases must agree on the names of what they send."""

from servecore import _core
from servecore.fl.messages import StrategyInfo, StrategyReply


def test_a_strategy_keeps_the_names_that_release_0_1_0_sends():
    encoded = _core.encode(StrategyReply(StrategyInfo("", 1, "", {}), "join", {}, None))
    assert b"servecore.fl.messages.Orders(stamp,action,config,weights)" in encoded
    assert b"servecore.fl.messages.Stamp(ticket,round,model,facts)" in encoded
