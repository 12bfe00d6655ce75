<annotation>
  <image>2008_000009</image>
  <visible_bounds xmin="3.71" ymin="3.82" width="58.18" height="59.24"/>
  <keypoints>
    <keypoint name="corner_5" visible="1" x="44.03" y="27.88"/>
    <keypoint name="corner_7" visible="1" x="38.29" y="33.9"/>
    <keypoint name="corner_1" visible="1" x="25.71" y="33.49"/>
    <keypoint name="corner_8" visible="1" x="41.52" y="48.41"/>
    <keypoint name="corner_0" visible="1" x="17.83" y="39.53"/>
    <keypoint name="corner_9" visible="1" x="27.43" y="39.13"/>
    <keypoint name="corner_4" visible="1" x="44.54" y="16.43"/>
    <keypoint name="corner_3" visible="1" x="34.89" y="28.09"/>
  </keypoints>
</annotation>
