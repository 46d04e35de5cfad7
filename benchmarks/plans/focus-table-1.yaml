# FOCUS-SFOD's Table 1, and Table 7 in the per-class columns.
# The published figures use OV-SAM masks. For those, add --set prior=DIRECTORY; the recipes use Grounded SAM's.
needs: cityscapes, foggy_cityscapes, sim10k and kitti
cost: About 15 GPU days for 54 runs and 9 source models, estimated from the paper's 8 hours for a run of IRG.
shared:
  irg: &irg {arch: frcnn-r50-c4, train: {short_side: 600}, settings: {protocol: voc07}, seeds: [0, 1, 2], baseline: irg, by_class: true, methods: [irg, focus]}
  pets: &pets {<<: *irg, arch: frcnn-vgg16, settings: {}, baseline: pets, methods: [pets, pets+focus]}
  simple: &simple {<<: *pets, arch: frcnn-vgg16-bn-s32, baseline: simple-sfod, methods: [simple-sfod, simple-sfod+focus]}
methods:
  pets+focus: {method: pets, clean: true, paerl: true}
  simple-sfod+focus: {method: simple-sfod, clean: true, paerl: true}
studies:
  - {<<: *irg, name: irg-foggy, recipe: cityscapes-to-foggy, published: {irg: 37.0, focus: 39.0}}
  - {<<: *pets, name: pets-foggy, recipe: cityscapes-to-foggy, tgt: "foggy_cityscapes:beta=all", published: {pets: 40.3, pets+focus: 41.9}}
  - {<<: *simple, name: simple-foggy, recipe: cityscapes-to-foggy, published: {simple-sfod: 45.0, simple-sfod+focus: 46.9}}
  - {<<: *irg, name: irg-sim10k, recipe: sim10k-to-cityscapes, published: {irg: 45.9, focus: 49.1}}
  - {<<: *pets, name: pets-sim10k, recipe: sim10k-to-cityscapes, published: {pets: 57.5, pets+focus: 59.1}}
  - {<<: *simple, name: simple-sim10k, recipe: sim10k-to-cityscapes, published: {simple-sfod: 55.4, simple-sfod+focus: 58.8}}
  - {<<: *irg, name: irg-kitti, recipe: kitti-to-cityscapes, published: {irg: 47.2, focus: 49.8}}
  - {<<: *pets, name: pets-kitti, recipe: kitti-to-cityscapes, published: {pets: 46.7, pets+focus: 48.9}}
  - {<<: *simple, name: simple-kitti, recipe: kitti-to-cityscapes, published: {simple-sfod: 46.2, simple-sfod+focus: 50.1}}
