# DenseNet-BC, L=250, k=24, from the paper: 15.3M parameters. The defaults follow the paper.
# For the runs without augmentation, add: --no-augment --drop_rate 0.2
depth: 250
growth_rate: 24
bottleneck: true
drop_after: conv
fit: crop
augmentation: standard
