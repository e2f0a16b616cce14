import torch


def assert_traceable(model, x, axis=0):
    """Assert that torch.export allows a dynamic row count and torch.compile has no graph break."""
    exported_program = torch.export.export(
        model, (x,), dynamic_shapes=({axis: torch.export.Dim("rows")},)
    )
    torch.compiler.reset()
    compiled_model, small_batch = (
        torch.compile(model, backend="eager", fullgraph=True),
        x.narrow(axis, 0, 2),
    )
    for traced_model in (exported_program.module(), compiled_model):
        torch.testing.assert_close(traced_model(small_batch), model(small_batch))
