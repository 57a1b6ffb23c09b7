"""Where a lowered program runs: in this process, or in a C++ `Module` on an emulated Arm."""

from unclone.backends import Runner, pte

# isort: split
import torch

NATIVE = "x86"


def allowed_arena(lowered, preferred, has_data_file):
    needs = {requirement.kind for requirement in lowered.report.requirements}
    if "shared_arenas" in needs:
        return "shared"
    return "default" if preferred == "in_memory" and has_data_file else preferred


def load(lowered, host, arena, data_path):
    if host == NATIVE:
        return Runner(lowered, data_path=data_path)
    # Imported late, so that a script for this host needs only the package.
    from arm_host import ArmRunner

    return ArmRunner(lowered, host, allowed_arena(lowered, arena, data_path), data_path=data_path)


def fed_back(lowered, host, data_path, method, inputs):
    """Calls a stateless method as C++ does in `h = forward(x, h)`, for each output that fits.

    Yields a description, the results, and the results when a copy of `h` is passed instead.
    """
    from arm_host import ArmModule, Returned

    described = pte.read_program(lowered.buffer).methods[method]
    taken = [described.values[index] for index in described.inputs]
    returned = [described.values[index] for index in described.outputs]
    # An unplanned input is not copied in, so it must not point into the arena.
    if lowered.signatures[method].mutated_inputs or any(given.mem_id is None for given in taken):
        return
    inputs = [
        torch.empty_permuted(x.shape, given.dim_order, dtype=x.dtype).copy_(x)
        for x, given in zip(inputs, taken, strict=True)
    ]
    module = ArmModule(lowered.buffer, host, data_path=data_path)
    for source, output in enumerate(module.call(method, inputs)):
        for target, x in enumerate(inputs):
            fits = (output.shape, output.dtype) == (x.shape, x.dtype) and x.is_floating_point()
            if fits and returned[source].dim_order == taken[target].dim_order:
                before, after = inputs[:target], inputs[target + 1 :]
                copied = module.call(method, [*before, output, *after])
                module.call(method, inputs)
                direct = module.call(method, [*before, Returned(source), *after])
                yield f"output {source} handed back as input {target}", direct, copied
