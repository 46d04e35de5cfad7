# The published methods on five architectures, scaled down for two CPU cores: small images, short schedules, few proposals.
shared:
  small: &small
    src: kitti
    settings: {imgsz: 384, batch: 4}
    train: {classes: [car, pedestrian, cyclist], steps: 400}
    adapt: {steps: 120, rounds: 3}
    images: 100
    val_images: 100
    probe_images: 5
  bdd: &bdd {<<: *small, tgt: bdd100k, val: bdd100k, methods: [mean-teacher, focus]}
  fog: &fog {<<: *small, tgt: kitti, val: kitti_semantics, variant: fog, methods: [mean-teacher, focus, labels]}
  yolo: &yolo {weights: ../models/yolo11n-kitti.pt, settings: {}}
  effdet: &effdet {arch: effdet-d0, settings: {batch: 4}}
methods:
  irg+focus: {method: irg, clean: true, paerl: true}
  pets+focus: {method: pets, clean: true, paerl: true}
  simple-sfod+focus: {method: simple-sfod, clean: true, paerl: true}
studies:
  - {<<: [*yolo, *bdd], name: yolo11n-bdd100k}
  - {<<: [*yolo, *fog], name: yolo11n-fog}
  - <<: *fog
    name: yolo11n-carla-to-kitti
    arch: yolo11n
    src: carla
    variant: null
    settings: {}
    train: {classes: [vehicle], steps: 600}
  - {<<: [*effdet, *fog], name: effdet-d0-fog}
  - {<<: [*effdet, *bdd], name: effdet-d0-bdd100k}
  - {<<: *fog, name: frcnn-effb0-fog, arch: frcnn-effb0, regions: 64}
  - {<<: *bdd, name: frcnn-effb0-bdd100k, arch: frcnn-effb0, regions: 64}
  - {<<: *fog, name: frcnn-r50-fog, arch: frcnn-r50, regions: 64}
  - <<: *bdd
    name: frcnn-r50-bdd100k
    arch: frcnn-r50
    regions: 64
    methods: [mean-teacher, focus, irg, irg+focus, pets, pets+focus, simple-sfod, simple-sfod+focus]
  - {<<: *fog, name: frcnn-vgg16-fog, arch: frcnn-vgg16, regions: 64}
  - {<<: *bdd, name: frcnn-vgg16-bdd100k, arch: frcnn-vgg16, regions: 64}
