name: signed
states: null # one for each singular value above the noise
