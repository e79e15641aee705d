# DenseNet, L=100, k=24, from the paper: 27.2M parameters. The defaults follow the paper.
# For the runs without augmentation, add: --no-augment --drop_rate 0.2
depth: 100
growth_rate: 24
bottleneck: false
drop_after: conv
fit: crop
augmentation: standard
