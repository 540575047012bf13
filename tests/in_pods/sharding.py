"""FSDP itself runs on CPUs. Accelerate and our layout choose it only for GPUs."""

from dataclasses import replace


def shard_on_the_cpu(set_attribute):
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    from mbt_stages.training import trainer

    set_up, lay_out = AcceleratorState.__init__, trainer.lay_out

    def with_fsdp(state, *arguments, fsdp_plugin=None, **options):
        set_up(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    set_attribute(AcceleratorState, "__init__", with_fsdp)
    set_attribute(trainer, "lay_out", lambda *given: replace(lay_out(*given), strategy="shard"))
