import lightning.pytorch as pl

from tests.format import trainers


class Module(trainers.Fitting, pl.LightningModule):
    pass


def build(shift):
    return trainers.build_with(pl, Module(), shift)


facts = trainers.facts
