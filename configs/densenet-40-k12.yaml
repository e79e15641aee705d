# DenseNet, L=40, k=12, from the paper: 1.0M parameters. The defaults follow the paper.
# For the runs without augmentation, add: --no-augment --drop_rate 0.2
depth: 40
growth_rate: 12
bottleneck: false
drop_after: conv
fit: crop
augmentation: standard
