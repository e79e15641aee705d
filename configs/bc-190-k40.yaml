# DenseNet-BC, L=190, k=40, from the paper: 25.6M parameters. The defaults follow the paper.
# For the runs without augmentation, add: --no-augment --drop_rate 0.2
depth: 190
growth_rate: 40
bottleneck: true
drop_after: conv
fit: crop
augmentation: standard
