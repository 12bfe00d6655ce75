<annotation>
  <image>2008_000003</image>
  <visible_bounds xmin="67.31" ymin="1.36" width="60.46" height="59.13"/>
  <keypoints>
    <keypoint name="corner_3" visible="1" x="109.09" y="12.53"/>
    <keypoint name="corner_2" visible="1" x="100.26" y="22.14"/>
    <keypoint name="corner_1" visible="1" x="92.55" y="22.77"/>
    <keypoint name="corner_9" visible="1" x="83.41" y="27.7"/>
    <keypoint name="corner_6" visible="1" x="104.39" y="45.54"/>
    <keypoint name="corner_4" visible="1" x="111.69" y="27.35"/>
    <keypoint name="corner_8" visible="1" x="80.72" y="40.77"/>
  </keypoints>
</annotation>
