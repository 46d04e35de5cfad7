# FOCUS-SFOD's Table 12: the sources of CLEAN's masks. The row focus uses Grounded SAM's.
needs: cityscapes and foggy_cityscapes, sim10k, and the masks that ESC-Net and OV-SAM make of both targets, in masks/esc-net and masks/ov-sam
cost: About 10 GPU days for 30 runs, 12 of which are shared with Table 1.
shared:
  irg: &irg {arch: frcnn-r50-c4, train: {short_side: 600}, settings: {protocol: voc07}, seeds: [0, 1, 2], baseline: irg, by_class: true}
  all: &all {<<: *irg, methods: [irg, focus, esc-net, ov-sam, source-map]}
methods:
  source-map: {method: focus, prior: source-map}
  esc-net: {method: focus, prior: masks/esc-net}
  ov-sam: {method: focus, prior: masks/ov-sam}
studies:
  - {<<: *all, name: irg-foggy, recipe: cityscapes-to-foggy, published: {irg: 37.0, ov-sam: 39.0}}
  - {<<: *all, name: irg-sim10k, recipe: sim10k-to-cityscapes, published: {irg: 45.9, ov-sam: 49.1}}
