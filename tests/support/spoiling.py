"""A graph pass that puts other operators in place of one."""

from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass

aten = ops.edge.aten


class Rewrite(ExportPass):
    def __init__(self, target, rewrite):
        super().__init__()
        self.target, self.rewrite = target, rewrite

    def call_operator(self, op, args, kwargs, meta):
        def call(op, *args):
            return ExportPass.call_operator(self, op, args, {}, meta)

        if op is self.target:
            return self.rewrite(call, *args)
        return super().call_operator(op, args, kwargs, meta)
