<annotation>
  <image>2008_000002</image>
  <visible_bounds xmin="67.43" ymin="1.24" width="61.76" height="58.98"/>
  <keypoints>
    <keypoint name="corner_0" visible="1" x="82.77" y="17.38"/>
    <keypoint name="corner_5" visible="1" x="114.93" y="35.49"/>
    <keypoint name="corner_6" visible="1" x="105.31" y="44.89"/>
    <keypoint name="corner_2" visible="1" x="102.41" y="21.37"/>
    <keypoint name="corner_9" visible="1" x="85.64" y="27.8"/>
    <keypoint name="corner_1" visible="1" x="93.0" y="22.75"/>
    <keypoint name="corner_4" visible="1" x="112.62" y="27.34"/>
    <keypoint name="corner_3" visible="1" x="109.19" y="15.65"/>
    <keypoint name="corner_8" visible="1" x="81.49" y="36.79"/>
  </keypoints>
</annotation>
